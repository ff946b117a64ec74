from .canvas import SlideCanvas as SlideCanvas
from .cohort import report_cohort as report_cohort
from .contact_sheet import contact_sheet as contact_sheet
from .contact_sheet import patch_pictures as patch_pictures
from .figures import literal as literal
from .figures import new_axes as new_axes
from .figures import save_figure as save_figure
from .pages import Page as Page

from .estimate import Estimate as Estimate
from .on_demand import open_slide_files as open_slide_files
from .run import ingest as ingest
from .run import plan_ingest as plan_ingest
from .slide import ScaleOption as ScaleOption
from .synthetic import draw_tissue as draw_tissue
from .synthetic import write_slide as write_slide

from .run import IngestResult as IngestResult
from .run import ingest as ingest
from .slide import ScaleOption as ScaleOption
from .synthetic import draw_tissue as draw_tissue
from .synthetic import write_slide as write_slide

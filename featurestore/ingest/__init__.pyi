from .estimating import Estimate as Estimate
from .estimating import estimate as estimate
from .options import IngestOptions as IngestOptions
from .planning import plan_ingest as plan_ingest
from .run import ingest as ingest
from .sets import CustomEncoder as CustomEncoder

from .estimating import Estimate as Estimate
from .estimating import estimate as estimate
from .planning import CustomEncoder as CustomEncoder
from .planning import plan_ingest as plan_ingest
from .run import ingest as ingest

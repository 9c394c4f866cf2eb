from .logical_axes import LogicalAxes as LogicalAxes
from .mesh import Mesh as Mesh
from .partition_rules import PartitionRules as PartitionRules
from .presets import preset as preset
from .specs import automatic_spec as automatic_spec
from .trees import constrain as constrain
from .trees import gather as gather
from .trees import shard as shard

__version__: str

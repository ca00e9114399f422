"""Names that need no probe: if one goes, ringfeed takes a slower way or refuses."""

ABC_MEMBERS = "_abc_"  # The prefix of what ABCMeta keeps in a class.
ATTRS_MODULE = "attr._make"  # Where the __getstate__ that attrs writes is defined.
C_MODULES = "_thread", "_sqlite3", "_io"  # The standard library's classes say they are from these.
MONAI_HISTORY = "_applied_operations"  # Of a MetaTensor.
STATE_DICT_METADATA = "_metadata"  # Of the OrderedDict that a torch module's state_dict() returns.

"""The private parts of Inductor, which takes seconds to import."""

from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

__all__ = ["CustomGraphPass", "compile_fx", "config", "get_hash_for_files", "list_mode_options"]

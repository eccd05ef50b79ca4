from _ulna_import_hook import install_layer

install_layer(__name__, "ulna.compat.litert", subpackages=("aot", "schema_py_generated", "tools"))

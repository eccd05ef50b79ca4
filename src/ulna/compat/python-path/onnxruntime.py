from _ulna_stand_in import become

become(__name__, "ulna.compat.onnxruntime")

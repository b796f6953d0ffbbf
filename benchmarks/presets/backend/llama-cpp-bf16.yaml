_target_: llama_cpp_backend.LlamaCpp
quant: BF16

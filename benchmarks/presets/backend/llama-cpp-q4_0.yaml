_target_: llama_cpp_backend.LlamaCpp
quant: Q4_0

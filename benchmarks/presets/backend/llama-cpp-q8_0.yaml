_target_: llama_cpp_backend.LlamaCpp
quant: Q8_0

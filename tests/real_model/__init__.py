"""`make test-real-model`: the bridge in front of real llama.cpp and Ollama, on this CPU."""

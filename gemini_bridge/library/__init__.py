"""`GeminiInterface` for scripts. Only `transport` imports google-genai, and only on first use."""

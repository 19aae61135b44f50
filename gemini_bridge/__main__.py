"""`python -m gemini_bridge`, for hosts such as Heroku that install only requirements.txt."""

from gemini_bridge.cli import main

if __name__ == "__main__":
    main(prog_name="gemini-bridge")

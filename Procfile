web: gunicorn app:app

"""The admin's operations: changing members, and backing up and restoring the store."""

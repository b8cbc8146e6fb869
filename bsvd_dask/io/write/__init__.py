"""The writers of tables, and the atomic publishing of all that is written."""

"""The SQLite store.

store       `SQLiteStore`: gives each call to the right thread and connection
tables      the statements for logs, blobs and the search index
listing     the statements for metadata and the list of sessions
schema      the tables, and the migration from format 1
file        connections that stay safe when SQLite's own locks are lost, or its files are moved
scrub       removes deleted bytes from the files
backup      copies a store that is in use
ownership   who may write to which session
signals     messages between the processes that share a store
locks       the file locks under all of these
forks       what a forked child does with the open files that it inherits
paths       tells a path from a connection string
errors      what each failure means to a user
"""

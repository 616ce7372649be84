"""The PostgreSQL store.

From the top: `store` turns each method into a statement; `client` retries it until a deadline; `server` makes each
blocking attempt, on the connection in `ownership` or on one from `pool`; `signals` listens; `connections` makes every
connection and cuts those that fall silent. `schema` and `statements` hold the SQL, and `opening` checks a database and
creates its schema, or calls `migration`. `address` reads the connection string and words errors, `attempts` has what
passes between `client` and `server`, and `memory_index` lets a read-only store be searched.
"""

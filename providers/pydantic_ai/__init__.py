"""Any model of pydantic-ai's as a provider. Only `provider` can be imported without that package."""

"""Tells what a server's refusal means, whether a provider of ours met it or some other client did."""

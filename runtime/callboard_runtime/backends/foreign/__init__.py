"""Runs any other causal LM with transformers' own modules. Only this package imports transformers.

Where a model's layers mix tokens only through transformers' attention interface, a tick is one call
on all its rows, over our paged cache. Any other model runs each sequence on a cache of its own.
"""

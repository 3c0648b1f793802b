"""The pytest side: options, collection, the item, reruns and the summary."""

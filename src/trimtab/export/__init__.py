"""What is done with saved weights: merging an adapter, converting another layout, and chatting."""

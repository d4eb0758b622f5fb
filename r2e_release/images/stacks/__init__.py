"""Layered images: where recipes are cut, the layers that ship, and the packs that hold them."""

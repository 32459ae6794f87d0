"""xoscar 0.9, on `towline.actors`."""

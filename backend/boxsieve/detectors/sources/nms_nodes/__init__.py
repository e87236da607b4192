"""An adapter for each type of NMS node. `nms_cut.py` cuts the graph with what it returns."""

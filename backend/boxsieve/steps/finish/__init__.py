"""The steps after NMS, which bring keypoints, corners and masks to a photo's pixels."""

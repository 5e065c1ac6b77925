"""The update step and the loop that ERM and DP-SGD share."""

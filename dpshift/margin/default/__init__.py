"""The default method: private scaling and whitening, a smooth loss, and calibration."""

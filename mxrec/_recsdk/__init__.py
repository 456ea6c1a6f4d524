"""What code written for Ascend RecSDK calls."""

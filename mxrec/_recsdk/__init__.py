"""The calls and files of Ascend RecSDK, for code that was written for it."""

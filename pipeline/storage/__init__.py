"""Folders on a disk or in a bucket, and the work store in one."""

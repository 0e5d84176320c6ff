# Only other Cython modules use this one; its .pxd declares what they get.

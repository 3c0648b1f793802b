"""Under `eager_device`: which of the device's own operators is wrong?"""

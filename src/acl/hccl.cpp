// Build scripts for CANN link libhccl even for one device. It has no functions here.

// torch's allocator header includes this. NVIDIA's own needs files that only come with nvcc.
#include <cuda_runtime_api.h>

#include "driver/mapping.h"

#include "driver/api.h"

namespace hotforge::driver {

Mapping::Mapping(std::size_t bytes) : size_(bytes) {
  const CallScope scope;
  int supported = 0;
  HOTFORGE_CU(DeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
              scope.context.device);
  if (supported == 0) {
    plain_ = Buffer(bytes);
    data_ = plain_.data();
    return;
  }

  CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = scope.context.device;
  std::size_t page = 0;
  HOTFORGE_CU(MemGetAllocationGranularity, &page, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  size_ = (bytes + page - 1) / page * page;
  CUmemGenericAllocationHandle memory = 0;
  check_allocation(cu().MemCreate(&memory, size_, &kind, 0), "cuMemCreate", size_);

  CUdeviceptr address = 0;
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult result = cu().MemAddressReserve(&address, size_, 0, 0, 0);
  if (result == CUDA_SUCCESS) result = cu().MemMap(address, size_, 0, memory, 0);
  if (result == CUDA_SUCCESS) result = cu().MemSetAccess(address, size_, &access, 1);
  // From here the memory lasts as long as it is mapped.
  cu().MemRelease(memory);
  if (result != CUDA_SUCCESS && address != 0) {
    cu().MemUnmap(address, size_);
    cu().MemAddressFree(address, size_);
  }
  check_allocation(result, "mapping memory", size_);
  data_ = reinterpret_cast<std::byte*>(address);
}

// A mapping belongs to the process and not to a context, so it is still ours after a device reset.
Mapping::~Mapping() {
  if (plain_.data() != nullptr) return;
  try {
    const RelaxedCapture relaxed;
    cu().MemUnmap(reinterpret_cast<CUdeviceptr>(data_), size_);
    cu().MemAddressFree(reinterpret_cast<CUdeviceptr>(data_), size_);
  } catch (const Error&) {
    // The driver has shut down.
  }
}

}  // namespace hotforge::driver

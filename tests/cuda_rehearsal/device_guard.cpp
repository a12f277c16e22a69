// A CUDA device that does nothing, so that autograd will run on fake CUDA tensors.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cstring>
using namespace c10;
static const Device only(kCUDA, 0);
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return only; }
  Device getDevice() const override { return only; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, only); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
static bool yes() { return true; }
template <class Method> static size_t slot(Method method) {  // Itanium ABI: a virtual's byte offset, plus 1.
  size_t offset;
  std::memcpy(&offset, &method, sizeof offset);
  return offset / sizeof(void*);
}
extern "C" void install() {
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard);
  static void* table[130];
  void**& hooks = *(void***)&at::detail::getCUDAHooks();
  std::memcpy(table, hooks - 2, sizeof table);
  hooks = table + 2;
  hooks[slot(&at::CUDAHooksInterface::hasPrimaryContext)] = (void*)yes;
  hooks[slot(&at::CUDAHooksInterface::supportsBFloat16ConvolutionWithCuDNNv8)] = (void*)yes;
  hooks[slot(&at::CUDAHooksInterface::supportsDepthwiseConvolutionWithCuDNN)] = (void*)yes;
}

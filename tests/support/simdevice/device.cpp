// The device itself: its memory, streams, events and kernels. See __init__.py.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/ForeachUtils.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/library.h>
#include <unistd.h>

namespace at::autocast {  // its header takes long to compile
ScalarType get_autocast_dtype(DeviceType);
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}

namespace {
using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::IValue;
using c10::Stream;
using Op = c10::OperatorHandle;
using Stack = torch::jit::Stack;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet SIM_KEYS(DispatchKey::PrivateUse1);
constexpr c10::DeviceIndex DEVICES = 2;

thread_local c10::DeviceIndex current = 0;
thread_local c10::StreamId streams[DEVICES] = {};
std::atomic<int64_t> allocated{0}, peak{0}, stream_ids{0}, launched{1};
std::atomic<bool> capturing{false};
std::mutex counts_lock;
std::map<std::string, int64_t> counts;
std::atomic<int64_t> calls_to_failure{-1};

// After an assert in a kernel, the host runs on for a while. From then on, every call fails.
void call_driver() {
  if (calls_to_failure > 0) calls_to_failure--;
  TORCH_CHECK(calls_to_failure, "sim error: device-side assert triggered");
}

// A forked child has no driver. CUDA warns there when an event is freed, and may abort for a tensor.
const pid_t owner = getpid();
void note_freed(const char* what) {
  if (getpid() != owner) fprintf(stderr, "sim warning: a forked process has freed %s\n", what);
}

void count(const std::string& what, int64_t times = 1) {
  call_driver();
  std::lock_guard<std::mutex> hold(counts_lock);
  counts[what] += times;
  if (what.starts_with("launch")) launched += times;
}

void wait_for_device(const std::string& why) {
  count("sync " + why);
  TORCH_CHECK(!capturing, "sim error: operation not permitted when stream is capturing");
}

Device resolved(Device device) { return Device(SIM, device.has_index() ? device.index() : current); }

struct Memory final : c10::Allocator {
  struct Block { void* data; int64_t bytes; };
  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    note_freed("a tensor");
    allocated -= block->bytes;
    c10::free_cpu(block->data);
    delete block;
  }
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{c10::alloc_cpu(bytes), int64_t(bytes)};
    peak = std::max(peak.load(), allocated += bytes);
    return {block->data, block, &release, Device(SIM, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;

struct Pinned final : c10::Allocator {
  static inline std::mutex lock;
  static inline std::map<const char*, size_t> blocks;
  static void release(void* data) {
    if (!calls_to_failure) std::abort();  // CUDA records an event here, in a destructor
    std::lock_guard<std::mutex> hold(lock);
    blocks.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard<std::mutex> hold(lock);
    auto* address = static_cast<const char*>(data);
    auto block = blocks.upper_bound(address);
    return block != blocks.begin() && (--block, address < block->first + block->second);
  }
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard<std::mutex> hold(lock);
    void* data = c10::alloc_cpu(bytes);
    if (data) blocks[static_cast<char*>(data)] = bytes;
    return {data, data, &release, Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, current); }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { current = resolved(d).index(); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Stream numbered(Device d, c10::StreamId id) const { return Stream(Stream::UNSAFE, resolved(d), id); }
  Stream getStream(Device d) const override { return numbered(d, streams[resolved(d).index()]); }
  Stream getDefaultStream(Device d) const override { return numbered(d, 0); }
  Stream getNewStream(Device d, int) const override { return numbered(d, ++stream_ids); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override {
    return numbered(s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    call_driver();
    *event = reinterpret_cast<void*>(launched.load());
  }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override { note_freed("an event"); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override {
    if (capturing) wait_for_device("query");
    return true;
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {  // a launch takes 1 ms
    return reinterpret_cast<int64_t>(end) - reinterpret_cast<int64_t>(start);
  }
  bool queryStream(const Stream&) const override { return true; }
  bool isStreamCapturing(const Stream&) const { return capturing; }
  void synchronizeEvent(void* event) const override {  // with nothing queued behind it, this is a drain
    wait_for_device(reinterpret_cast<int64_t>(event) == launched ? "last event" : "event");
  }
  void synchronizeStream(const Stream&) const override { wait_for_device("stream"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device("device"); }
};

void grow(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard on(storage.device());
  auto fresh = memory.allocate(bytes);
  if (storage.data() && bytes) memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override { return Pinned::holds(data); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override { grow(storage, bytes); }
};

// The same memory as a tensor of the other device. It keeps the first one's storage alive.
Tensor aliased(const Tensor& tensor, Device device) {
  auto* keeper = new c10::Storage(tensor.storage());
  auto drop = [](void* context) { delete static_cast<c10::Storage*>(context); };
  c10::Storage storage(c10::Storage::use_byte_size_t(), keeper->nbytes(),
      c10::DataPtr(keeper->mutable_data(), keeper, drop, device), c10::GetCPUAllocator(), true);
  auto key = device.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "sim error: an illegal memory access was encountered");
  return aliased(tensor, at::kCPU);
}

Tensor blank(Tensor tensor) {  // deterministic mode fills new memory with NaN
  auto& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() && tensor.numel())
    memset(tensor.storage().mutable_data(), 0xff, tensor.storage().nbytes());
  return tensor;
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard on(resolved(device.value_or(Device(SIM))));
  return blank(at::detail::empty_strided_generic(size, stride, &memory, SIM_KEYS, c10::dtype_or_default(dtype)));
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard on(resolved(device.value_or(Device(SIM))));
  return blank(at::detail::empty_generic(size, &memory, SIM_KEYS, c10::dtype_or_default(dtype), format));
}

// Gives `tensor` the shape and the values of `host`.
void take_over(const Tensor& tensor, const Tensor& host) {
  auto bytes = host.storage().nbytes();
  if (bytes > tensor.storage().nbytes()) grow(tensor.storage(), bytes);
  if (bytes && tensor.storage().data() != host.storage().data())
    memcpy(tensor.storage().mutable_data(), host.storage().data(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
}

struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard off{c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.is_cpu() || to.is_cpu()) {
    std::string way = from.is_cpu() ? "to device" : "to host";
    count("copy " + way);
    const bool pageable = to.is_cpu() && to.numel() && !Pinned::holds(to.const_data_ptr());
    if (!non_blocking || pageable) wait_for_device("copy " + way);
  } else {
    count(from.device() == to.device() ? "launch copy_" : "copy between devices");
  }
  BelowAutograd plain;
  on_host(to).copy_(on_host(from));
  return to;
}

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), change));
  return list;
}

bool among(const std::string& name, const std::string& names) { return names.find(" " + name + " ") != names.npos; }

int64_t launches(const std::string& name, c10::ArrayRef<IValue> arguments) {
  std::vector<std::vector<Tensor>> lists;
  for (auto& argument : arguments)
    if (argument.isTensorList() && argument.toTensorList().size()) lists.push_back(argument.toTensorVector());
  if (among(name, " resize_ _local_scalar_dense ")) return 0;
  if (lists.empty()) return 1;
  int64_t tensors = lists[0].size(), chunks = 0;
  if (name == "cat") {
    int64_t batch = 128;
    for (auto& tensor : lists[0])
      if (tensor.dtype() != lists[0][0].dtype()) return tensors;
      else if (!tensor.is_contiguous(tensor.suggest_memory_format())) batch = 64;
    return (tensors + batch - 1) / batch;
  }
  if (name.starts_with("_foreach")) {
    std::vector<at::TensorList> views(lists.begin(), lists.end());
    if (!at::native::can_use_fast_route(views)) return tensors;
  } else if (!name.starts_with("_fused") && !name.starts_with("_amp_foreach")) {
    return 1;
  }
  for (auto& tensor : lists[0]) chunks += (tensor.numel() + 65535) / 65536;
  int64_t batch = std::array{110, 64, 48, 36}[std::min<size_t>(lists.size(), 4) - 1];
  int64_t kernels = std::max((tensors + batch - 1) / batch, (chunks + 319) / 320);
  return kernels + (name == "_foreach_norm" ? 1 + (tensors + 399) / 400 : 0);  // zeros, last sums
}

// CUDA first copies what it reduces into the result's dtype, unless that is from half to float32.
void make_room_for_cast(const Tensor& input, at::ScalarType to) {
  auto from = input.scalar_type();
  if (c10::toRealValueType(from) != to && from != to && !(at::isReducedFloatingType(from) && to == at::kFloat))
    memory.allocate(input.numel() * c10::elementSize(to));
}

void run_on_host(const Op& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().find("::") + 2);
  const size_t first = stack->size() - schema.arguments().size();
  const bool indexes = among(name, " index _index_put_impl_ "), pairwise = name.starts_with("_foreach");
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;  // on the device, and on the host
  if (auto kernels = launches(name, torch::jit::last(*stack, schema.arguments().size()))) count("launch " + name, kernels);
  if (among(name, " _local_scalar_dense nonzero masked_select equal _unique2 unique_dim unique_consecutive bincount repeat_interleave "))
    wait_for_device(name);
  for (size_t i = first; i < stack->size(); i++) {
    auto& argument = (*stack)[i];
    if (argument.isDevice()) {
      device = resolved(argument.toDevice());
      argument = Device(at::kCPU);
    }
    const bool is_index = indexes && argument.isList();
    argument = mapped(argument, [&](const Tensor& tensor) {
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) wait_for_device(name);
      if (tensor.is_cpu() && (is_index || !tensor.dim())) return tensor;
      TORCH_CHECK(pairwise || (!tensor.is_cpu() && tensor.device() == device.value_or(tensor.device())),
          "Expected all tensors to be on the same device, but ", name, " was given one on ", tensor.device());
      if (tensor.is_cpu()) return tensor;
      device = tensor.device();
      return pairs.emplace_back(tensor, on_host(tensor)).second;
    });
  }
  BelowAutograd plain;
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  if (among(name, " sum mean linalg_vector_norm count_nonzero "))
    make_room_for_cast(pairs[0].first, stack->back().toTensor().scalar_type());
  if (name == "_foreach_norm") {
    std::vector<Tensor> inputs;
    for (auto& pair : pairs) inputs.push_back(pair.first);
    if (inputs[0].is_complex() || !at::native::can_use_fast_route({at::TensorList(inputs)}))
      for (auto& input : inputs) make_room_for_cast(input, stack->back().toTensorList().get(0).scalar_type());
  }
  for (auto& [tensor, host] : pairs)
    if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) take_over(tensor, host);
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& host) {
      for (auto& pair : pairs)
        if (pair.second.is_same(host)) return pair.first;
      auto result = empty({0}, host.scalar_type(), {}, device, {}, {});
      take_over(result, host);
      return result;
    });
}

// Views and `set_` touch no data, so the CPU's kernels work on the device's own tensors.
void run_in_place(const Op& op, Stack* stack) { op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack); }
void do_nothing(const Op& op, Stack* stack) { torch::jit::drop(*stack, op.schema().arguments().size()); }

template <bool lower>
void autocast(const Op& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard off(DispatchKey::AutocastPrivateUse1);
  auto dtype = lower ? at::autocast::get_autocast_dtype(SIM) : at::kFloat;
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); i++)
    (*stack)[i] = mapped((*stack)[i], [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, SIM); });
  op.callBoxed(stack);
}

template <void (*kernel)(const Op&, Stack*)>
void bind(torch::Library& library, const std::vector<std::string>& names) {
  for (auto& name : names) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void install(std::map<std::string, std::vector<std::string>> ops) {
  struct : c10::WarningHandler { void process(const c10::Warning&) override {} } quiet;
  c10::WarningUtils::WarningHandlerGuard overriding_collectives(&quiet);
  c10::SetAllocator(SIM, &memory);
  c10::impl::DeviceGuardImplRegistrar(SIM, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  auto& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  bind<do_nothing>(aten, {"record_stream"});
  bind<run_in_place>(aten, ops["views"]);
  bind<run_on_host>(aten, ops["kernels"]);
  bind<run_on_host>(library("c10d", DispatchKey::PrivateUse1), ops["collectives"]);
  auto& casts = library("aten", DispatchKey::AutocastPrivateUse1);
  bind<autocast<true>>(casts, ops["lower"]);
  bind<autocast<false>>(casts, ops["float32"]);
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
}
}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("install", &install);
  module.def("counts", [] { std::lock_guard<std::mutex> hold(counts_lock); return counts; });
  module.def("take_peak_bytes", [] { return peak.exchange(allocated.load()); });
  module.def("allocated_bytes", [] { return allocated.load(); });
  module.def("set_capturing", [](bool on) { capturing = on; });
  module.def("fail_after", [](int64_t calls) { calls_to_failure = calls; });
  module.def("is_capturing", [] { return capturing.load(); });
}

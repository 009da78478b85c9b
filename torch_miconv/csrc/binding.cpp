// The only file that knows Python and PyTorch. It loads kernel libraries and runs programs of their steps.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/stable/c/shim.h>

#include "common/kernel.h"

namespace py = pybind11;

namespace miconv {
namespace {

// Libraries stay loaded for good. The GIL guards the table.
const Kernels& kernels_of(const std::string& path) {
  static auto& libraries = *new std::map<std::string, Kernels>;
  if (!libraries.count(path)) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "miconv_kernels") : nullptr;
    if (!entry) throw std::runtime_error(std::string("cannot load a kernel library: ") + dlerror());
    reinterpret_cast<void (*)(Kernels&)>(entry)(libraries[path]);
  }
  return libraries[path];
}

void run_parallel(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context) {
  if (torch_parallel_for(0, count, grain, body, context)) throw std::runtime_error("a CPU kernel failed");
}

void* address_of(py::handle tensor) {
  static const py::handle name = PyUnicode_InternFromString("data_ptr");
  const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr()));
  if (!address) throw py::error_already_set();
  return PyLong_AsVoidPtr(address.ptr());
}

// A view of a storage that was freed points at its own offset, so only a low address needs a closer look.
bool is_allocated(py::handle tensor, void* address) {
  return reinterpret_cast<uintptr_t>(address) >> 40 ||
         (address && tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>() > 0);
}

void* input_address(py::handle tensor, bool has_elements) {
  void* address = address_of(tensor);
  if (has_elements && !is_allocated(tensor, address))
    throw std::runtime_error("The tensor has a non-zero number of elements, but its data is not allocated");
  return address;
}

bool is_aligned(void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

std::vector<bool> alignments(const py::sequence& tensors) {
  std::vector<bool> aligned;
  for (const py::handle tensor : tensors) aligned.push_back(is_aligned(address_of(tensor)));
  return aligned;
}

class Program {
  friend class Sequence;

 public:
  using Description = std::tuple<std::string, std::string, Arguments::Values>;  // library, kernel, arguments

  Program(const std::vector<Description>& steps, std::vector<bool> input_has_elements)
      : input_has_elements_(std::move(input_has_elements)) {
    if (input_has_elements_.size() > kFirstOutputSlot) throw std::logic_error("too many inputs");
    for (const auto& [path, name, values] : steps) {
      const Kernels& kernels = kernels_of(path);
      if (!kernels.count(name)) throw std::logic_error(path + " has no kernel " + name);
      steps_.push_back(kernels.at(name)(Arguments(values)));
    }
  }

  void run(const py::tuple& inputs, const py::list& outputs, py::handle workspace, const py::tuple& scalars,
           int device, uintptr_t stream) const {
    if (inputs.size() != input_has_elements_.size() || outputs.size() > kWorkspaceSlot - kFirstOutputSlot ||
        scalars.size() > kMaxScalars)
      throw std::logic_error("a launch was given the wrong number of arguments");
    Call call{{}, {}, device, reinterpret_cast<void*>(stream), run_parallel};
    for (size_t i = 0; i < inputs.size(); ++i)
      call.buffers[i] = input_address(inputs[i], input_has_elements_[i]);
    for (size_t i = 0; i < outputs.size(); ++i) call.buffers[kFirstOutputSlot + i] = address_of(outputs[i]);
    if (!workspace.is_none()) call.buffers[kWorkspaceSlot] = address_of(workspace);
    for (size_t i = 0; i < scalars.size(); ++i) call.scalars[i] = scalars[i].cast<double>();
    const py::gil_scoped_release unlocked;
    for (const Step& step : steps_) step(call);
  }

 private:
  std::vector<Step> steps_;
  std::vector<bool> input_has_elements_;
};

// Makes programs that differ in a few integers, without reading all their arguments from Python each time.
class Blueprint {
 public:
  using Blank = std::tuple<size_t, std::string, size_t, size_t>;  // step, argument, index, and which value

  Blueprint(std::vector<Program::Description> steps, std::vector<bool> input_has_elements,
            const std::vector<Blank>& blanks)
      : steps_(std::move(steps)), input_has_elements_(std::move(input_has_elements)) {
    for (const auto& [step, name, index, value] : blanks)
      blanks_.emplace_back(&std::get<Arguments::Values>(steps_.at(step)).at(name).at(index), value);
  }
  Blueprint(const Blueprint&) = delete;

  // The GIL guards the steps.
  Program program(const py::list& values) {
    for (const auto& [integer, value] : blanks_) *integer = values[value].cast<int64_t>();
    return Program(steps_, input_has_elements_);
  }

 private:
  std::vector<Program::Description> steps_;
  std::vector<bool> input_has_elements_;
  std::vector<std::pair<int64_t*, size_t>> blanks_;
};

// Programs that run one after another, each with its buffers somewhere in a common list of tensors.
class Sequence {
 public:
  using Place = std::tuple<size_t, size_t, int64_t>;  // a slot, a tensor's index and an offset in bytes

  // The kernels were chosen for these alignments of the first tensors.
  explicit Sequence(std::vector<bool> aligned) : aligned_(std::move(aligned)) {}

  void append(const Program& program, const std::vector<Place>& places, const py::tuple& scalars) {
    Part part{&program, places, {{}, {}, 0, nullptr, run_parallel}};
    for (size_t i = 0; i < scalars.size(); ++i) part.call.scalars[i] = scalars[i].cast<double>();
    for (const auto& [slot, tensor, offset_bytes] : places)
      read_[tensor] |= slot < program.input_has_elements_.size() && program.input_has_elements_[slot];
    parts_.push_back(std::move(part));
  }

  // Runs nothing, and returns false, if a tensor has another alignment.
  bool run(const py::list& tensors, int device, uintptr_t stream) const {
    std::vector<char*> addresses(tensors.size());
    for (const auto [index, has_elements] : read_) {
      addresses.at(index) = static_cast<char*>(input_address(tensors[index], has_elements));
      if (index < aligned_.size() && is_aligned(addresses[index]) != aligned_[index]) return false;
    }
    const py::gil_scoped_release unlocked;
    for (const Part& part : parts_) {
      Call call = part.call;
      call.device = device, call.stream = reinterpret_cast<void*>(stream);
      for (const auto& [slot, tensor, offset_bytes] : part.places)
        call.buffers[slot] = addresses[tensor] + offset_bytes;
      for (const Step& step : part.program->steps_) step(call);
    }
    return true;
  }

 private:
  struct Part {
    const Program* program;
    std::vector<Place> places;
    Call call;
  };

  std::vector<bool> aligned_;
  std::vector<Part> parts_;
  std::map<size_t, bool> read_;  // for each tensor in use, whether a program reads elements of it
};

}  // namespace
}  // namespace miconv

PYBIND11_MODULE(miconv_binding, module) {
  using miconv::Blueprint, miconv::Program, miconv::Sequence;
  module.def("alignments", &miconv::alignments);
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init<const std::vector<Program::Description>&, std::vector<bool>>())
      .def("run", &Program::run);
  py::class_<Blueprint>(module, "Blueprint", py::module_local())
      .def(py::init<std::vector<Program::Description>, std::vector<bool>,
                    const std::vector<Blueprint::Blank>&>())
      .def("program", &Blueprint::program);
  py::class_<Sequence>(module, "Sequence", py::module_local())
      .def(py::init<std::vector<bool>>())
      .def("append", &Sequence::append, py::keep_alive<1, 2>())
      .def("run", &Sequence::run);
}

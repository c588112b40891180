#include "torch/distributed/collectives.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <numeric>

#include "runtime/error.h"
#include "runtime/hooks.h"
#include "torch/device/streams.h"

namespace anynpu::hccl {
namespace {

using at::Tensor;
using Counts = std::vector<int64_t>;

template <class... Parts>
void require(bool holds, std::string_view op, const Parts&... parts) {
  if (!holds) throw Error(ErrorDomain::kDist, ErrorCode::kValue, concat(op, ": ", parts...));
}

int checked_rank(const Communicator& group, std::string_view op, int64_t rank) {
  require(0 <= rank && rank < group.size(), op, "invalid rank ", rank, " in a group of ",
          group.size());
  return static_cast<int>(rank);
}

void check_dtypes(std::string_view op, at::TensorList tensors, const Tensor& like) {
  for (const Tensor& tensor : tensors) {
    require(tensor.dtype() == like.dtype(), op, "tensors must have one dtype, got ", like.dtype(),
            " and ", tensor.dtype());
  }
}

void check_rank_list(const Communicator& group, std::string_view op, const Tensors& list,
                     const Tensor& own) {
  require(std::ssize(list) == group.size(), op, "the list needs a tensor for each of ",
          group.size(), " ranks, got ", list.size());
  check_dtypes(op, list, own);
  const Tensor& listed = list[group.rank()];
  require(listed.numel() == own.numel(), op, "this rank's tensor has shape ", own.sizes(),
          " but its place in the list has shape ", listed.sizes());
}

void check_wholes(const Communicator& group, std::string_view op, const Tensors& wholes,
                  const Tensors& parts) {
  require(wholes.size() == parts.size(), op, "needs as many outputs as inputs");
  for (size_t i = 0; i < parts.size(); ++i) {
    check_dtypes(op, wholes[i], parts[i]);
    require(wholes[i].numel() == parts[i].numel() * group.size(), op, "a tensor of shape ",
            wholes[i].sizes(), " is not ", group.size(), " times one of shape ", parts[i].sizes());
  }
}

// The bytes for each rank.
Counts split_bytes(const Communicator& group, const Tensor& tensor, c10::IntArrayRef splits) {
  constexpr std::string_view kOp = "all_to_all_single";
  require(tensor.dim() > 0, kOp, "tensors need an axis to split");
  const int64_t rows = tensor.size(0);
  Counts counts = splits.empty() ? Counts(group.size(), rows / group.size()) : splits.vec();
  const auto fits = [&](int64_t count) { return 0 <= count && count <= rows; };
  require(std::ssize(counts) == group.size() && std::ranges::all_of(counts, fits) &&
              std::reduce(counts.begin(), counts.end()) == rows,
          kOp, "cannot split ", rows, " rows over ", group.size(), " ranks with sizes ", splits);
  for (int64_t& count : counts)
    count *= rows == 0 ? 0 : static_cast<int64_t>(tensor.nbytes()) / rows;
  return counts;
}

std::string with_terms(std::string_view call, const Launch& how) {
  return how.terms.empty() ? std::string(call) : concat(call, " [", how.terms, "]");
}

Tensors with_factor(Tensors inputs, const ReduceOp& op) {
  if (op.factor_tensor.defined()) inputs.push_back(op.factor_tensor);
  return inputs;
}

// Makes the Reducer inside a job, whose inputs came from with_factor(). A job holds no npu tensor.
auto reducer_for(ReduceOp op) {
  const bool has_factor = std::exchange(op.factor_tensor, Tensor()).defined();
  return [op, has_factor](const Tensors& inputs, const Tensor& like) {
    return Reducer(op, like.scalar_type(), has_factor ? inputs.back() : Tensor());
  };
}

// From here to the collectives themselves, tensors are a job's.

bool is_plain(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Not view(-1), which may keep any stride for one element or none.
Tensor flat_view(const Tensor& plain) { return plain.as_strided({plain.numel()}, {1}); }

// The elements of all the tensors in a row: a view if that will do.
Tensor packed(at::TensorList tensors) {
  Tensors rows;
  for (const Tensor& tensor : tensors) {
    rows.push_back(flat_view(tensor.resolve_conj().resolve_neg().contiguous()));
  }
  return rows.size() == 1 ? rows[0] : at::cat(rows);
}

// Room for the same, to be unpacked.
Tensor room_for(at::TensorList tensors) {
  if (tensors.size() == 1 && is_plain(tensors[0])) return flat_view(tensors[0]);
  int64_t count = 0;
  for (const Tensor& tensor : tensors) count += tensor.numel();
  return at::empty({count}, tensors[0].options());
}

void unpack(const Tensor& row, at::TensorList tensors) {
  if (tensors.size() == 1 && row.is_alias_of(tensors[0])) return;
  int64_t start = 0;
  for (const Tensor& tensor : tensors) {
    tensor.copy_(row.narrow(0, start, tensor.numel()).view(tensor.sizes()));
    start += tensor.numel();
  }
}

Tensor bytes_of(const Tensor& row) { return row.view(at::kByte); }

Counts bytes_in_each(at::TensorList tensors) {
  Counts counts;
  for (const Tensor& tensor : tensors) counts.push_back(static_cast<int64_t>(tensor.nbytes()));
  return counts;
}

Counts for_all(const Transport& transport, const Tensor& tensor) {
  Counts counts(transport.size(), static_cast<int64_t>(tensor.nbytes()));
  return counts;
}

Counts only_for(int rank, const Transport& transport, const Tensor& tensor) {
  Counts counts(transport.size());
  counts[rank] = static_cast<int64_t>(tensor.nbytes());
  return counts;
}

bool all_equal(const Counts& counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

void agree_on_size(Transport& transport, const std::string& call, const Tensor& tensor) {
  const Counts counts = for_all(transport, tensor);
  transport.agree(call, counts, counts);
}

// An empty list stands for no bytes.
void shuffle(Transport& transport, const std::string& call, const Tensors& outputs,
             const Counts& received, const Tensors& inputs, const Counts& sent) {
  transport.agree(concat(call, " of ", (inputs.empty() ? outputs : inputs)[0].dtype()), sent,
                  received);
  Tensor from = inputs.empty() ? at::empty({0}, outputs[0].options()) : packed(inputs);
  const Tensor to = outputs.empty() ? at::empty({0}, from.options()) : room_for(outputs);
  if (at::get_overlap_status(to, from) != at::MemOverlapStatus::No) from = from.clone();
  transport.all_to_all(bytes_of(to), bytes_of(from), received, sent);
  unpack(to, outputs);
}

// `output` is undefined except on the root.
void reduce_to(int root, Transport& transport, const Reducer& reducer, const Tensor& output,
               const Tensor& input) {
  Tensor values = reducer.encode(packed(input));
  if (values.is_alias_of(input) && !output.is_same(input)) values = values.clone();
  transport.reduce(values, reducer.reduction(), root);
  if (root != transport.rank()) return;
  const Tensor result = room_for(output);
  reducer.decode(values, result, transport.size());
  unpack(result, output);
}

void reduce_equal_parts(Transport& transport, const Reducer& reducer, const Tensor& output,
                        at::TensorList inputs) {
  const Tensor result = room_for(output), buffer = reducer.buffer_for(result);
  transport.reduce_scatter(buffer, reducer.encode(packed(inputs)), reducer.reduction());
  reducer.decode(buffer, result, transport.size());
  unpack(result, output);
}

// `kinds` are the messages without their tensors.
template <class Send>
Communicator::Run message_job(std::vector<Message> kinds, Send send) {
  return [kinds = std::move(kinds), send](Transport& transport, const Tensors& in,
                                          const Tensors& out) {
    std::vector<Message> messages = kinds;
    Tensors rooms;
    auto input = in.begin();
    for (Message& message : messages) {
      if (!message.outgoing) rooms.push_back(room_for(out[rooms.size()]));
      message.tensor = bytes_of(message.outgoing ? packed(*input++) : rooms.back());
    }
    send(transport, messages);
    for (size_t i = 0; i < out.size(); ++i) unpack(rooms[i], out[i]);
  };
}

template <class Send>
Pending launch_messages(Communicator& group, std::string_view op, std::vector<Message> messages,
                        const Communicator::Route& route, Send send) {
  Tensors inputs, outputs;
  for (Message& message : messages) {
    (message.outgoing ? inputs : outputs).push_back(std::exchange(message.tensor, Tensor()));
  }
  return group.launch(op, std::move(inputs), std::move(outputs), {},
                      message_job(std::move(messages), send), route);
}

}  // namespace

Pending broadcast(Communicator& group, const Tensor& tensor, int64_t root_rank, const Launch& how) {
  const int root = checked_rank(group, "broadcast", root_rank);
  Tensors inputs, outputs;
  (root == group.rank() ? inputs : outputs).push_back(tensor);
  return group.launch("broadcast", inputs, outputs, how,
                      [root](Transport& transport, const Tensors& in, const Tensors& out) {
                        const Tensor row = out.empty() ? packed(in) : room_for(out);
                        agree_on_size(transport,
                                      concat("broadcast of ", row.dtype(), " from ", root), row);
                        transport.broadcast(bytes_of(row), root);
                        unpack(row, out);
                      });
}

Pending all_reduce(Communicator& group, const Tensors& tensors, const ReduceOp& op,
                   const Launch& how) {
  constexpr std::string_view kOp = "all_reduce";
  require(!tensors.empty(), kOp, "got no tensors");
  check_dtypes(kOp, tensors, tensors[0]);
  check_reduction(kOp, op, tensors[0].scalar_type(), /*takes_flags=*/true);
  const auto run = [make = reducer_for(op)](Transport& transport, const Tensors& in,
                                            const Tensors& out) {
    const Reducer reducer = make(in, out[0]);
    const Tensor row = packed(out), values = reducer.encode(row);
    const std::string parts =  // Their bounds must agree too.
        out.size() == 1 ? "" : concat(" in parts #", c10::get_hash(bytes_in_each(out)));
    agree_on_size(transport, "all_reduce with " + reducer.describe() + parts, row);
    transport.all_reduce(values, reducer.reduction());
    reducer.decode(values, row, transport.size());
    unpack(row, out);
  };
  return group.launch(kOp, with_factor(tensors, op), tensors, how, run);
}

Pending reduce(Communicator& group, const Tensor& tensor, const ReduceOp& op, int64_t root_rank,
               const Launch& how) {
  constexpr std::string_view kOp = "reduce";
  const int root = checked_rank(group, kOp, root_rank);
  check_reduction(kOp, op, tensor.scalar_type(), /*takes_flags=*/true);
  const auto run = [root, make = reducer_for(op)](Transport& transport, const Tensors& in,
                                                  const Tensors& out) {
    const Reducer reducer = make(in, in[0]);
    agree_on_size(transport, concat("reduce with ", reducer.describe(), " to ", root), in[0]);
    reduce_to(root, transport, reducer, out.empty() ? Tensor() : out[0], in[0]);
  };
  return group.launch(kOp, with_factor({tensor}, op),
                      root == group.rank() ? Tensors{tensor} : Tensors(), how, run);
}

Pending all_gather(Communicator& group, const Tensors& outputs, const Tensor& input,
                   const Launch& how) {
  check_rank_list(group, "all_gather", outputs, input);
  const auto run = [](Transport& transport, const Tensors& in, const Tensors& out) {
    const Tensor own = packed(in), all = room_for(out);
    const Counts counts = bytes_in_each(out);
    transport.agree(concat("all_gather of ", own.dtype()), for_all(transport, own), counts);
    if (all_equal(counts)) {
      transport.all_gather(bytes_of(all), bytes_of(own));
    } else {
      const Tensors parts = bytes_of(all).split_with_sizes(counts);
      parts[transport.rank()].copy_(bytes_of(own));
      for (int rank = 0; rank < transport.size(); ++rank) transport.broadcast(parts[rank], rank);
    }
    unpack(all, out);
  };
  return group.launch("all_gather", {input}, outputs, how, run);
}

Pending reduce_scatter(Communicator& group, const Tensor& output, const Tensors& inputs,
                       const ReduceOp& op, const Launch& how) {
  constexpr std::string_view kOp = "reduce_scatter";
  check_rank_list(group, kOp, inputs, output);
  check_reduction(kOp, op, output.scalar_type(), /*takes_flags=*/false);
  const auto run = [make = reducer_for(op)](Transport& transport, const Tensors& in,
                                            const Tensors& out) {
    const Reducer reducer = make(in, out[0]);
    const at::TensorList parts(in.data(), transport.size());
    const Counts counts = bytes_in_each(parts);
    transport.agree("reduce_scatter with " + reducer.describe(), counts,
                    for_all(transport, out[0]));
    if (all_equal(counts)) {
      reduce_equal_parts(transport, reducer, out[0], parts);
      return;
    }
    for (int rank = 0; rank < transport.size(); ++rank) {
      reduce_to(rank, transport, reducer, rank == transport.rank() ? out[0] : Tensor(), in[rank]);
    }
  };
  return group.launch(kOp, with_factor(inputs, op), {output}, how, run);
}

Pending all_gather_into_tensor(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                               const Launch& how) {
  constexpr std::string_view kOp = "all_gather_into_tensor";
  check_wholes(group, kOp, outputs, inputs);
  const auto run = [call = with_terms("all_gather", how)](Transport& transport, const Tensors& in,
                                                          const Tensors& out) {
    for (size_t i = 0; i < out.size(); ++i) {
      const Tensor own = packed(in[i]), all = room_for(out[i]);
      agree_on_size(transport, concat(call, " of ", own.dtype()), own);
      transport.all_gather(bytes_of(all), bytes_of(own));
      unpack(all, out[i]);
    }
  };
  return group.launch(kOp, inputs, outputs, how, run);
}

Pending reduce_scatter_tensor(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                              const ReduceOp& op, const Launch& how) {
  constexpr std::string_view kOp = "reduce_scatter_tensor";
  check_wholes(group, kOp, inputs, outputs);
  for (const Tensor& output : outputs) {
    check_reduction(kOp, op, output.scalar_type(), /*takes_flags=*/false);
  }
  const auto run = [make = reducer_for(op)](Transport& transport, const Tensors& in,
                                            const Tensors& out) {
    for (size_t i = 0; i < out.size(); ++i) {
      const Reducer reducer = make(in, out[i]);
      agree_on_size(transport, "reduce_scatter with " + reducer.describe(), out[i]);
      reduce_equal_parts(transport, reducer, out[i], in[i]);
    }
  };
  return group.launch(kOp, with_factor(inputs, op), outputs, how, run);
}

Pending gather(Communicator& group, const Tensors& outputs, const Tensor& input, int64_t root_rank,
               const Launch& how) {
  const int root = checked_rank(group, "gather", root_rank);
  if (root == group.rank()) check_rank_list(group, "gather", outputs, input);
  warn_once("hccl gather",
            "HCCL has no gather. On Ascend it runs as all_gather, which needs room for the whole "
            "result on every rank.");
  const auto run = [root](Transport& transport, const Tensors& in, const Tensors& out) {
    shuffle(transport, concat("gather to ", root), out,
            out.empty() ? Counts(transport.size()) : bytes_in_each(out), in,
            only_for(root, transport, in[0]));
  };
  return group.launch("gather", {input}, root == group.rank() ? outputs : Tensors(), how, run);
}

Pending scatter(Communicator& group, const Tensor& output, const Tensors& inputs, int64_t root_rank,
                const Launch& how) {
  const int root = checked_rank(group, "scatter", root_rank);
  if (root == group.rank()) check_rank_list(group, "scatter", inputs, output);
  const auto run = [root](Transport& transport, const Tensors& in, const Tensors& out) {
    shuffle(transport, concat("scatter from ", root), out, only_for(root, transport, out[0]), in,
            in.empty() ? Counts(transport.size()) : bytes_in_each(in));
  };
  return group.launch("scatter", root == group.rank() ? inputs : Tensors(), {output}, how, run);
}

Pending all_to_all(Communicator& group, const Tensors& outputs, const Tensors& inputs,
                   const Launch& how) {
  constexpr std::string_view kOp = "all_to_all";
  require(inputs.size() == outputs.size() && std::ssize(inputs) == group.size(), kOp,
          "both lists need a tensor for each of ", group.size(), " ranks, got ", outputs.size(),
          " outputs and ", inputs.size(), " inputs");
  check_rank_list(group, kOp, inputs, outputs[group.rank()]);
  check_dtypes(kOp, outputs, inputs[0]);
  return group.launch(
      kOp, inputs, outputs, how,
      [call = with_terms(kOp, how)](Transport& transport, const Tensors& in, const Tensors& out) {
        shuffle(transport, call, out, bytes_in_each(out), in, bytes_in_each(in));
      });
}

Pending all_to_all_single(Communicator& group, const Tensor& output, const Tensor& input,
                          c10::IntArrayRef output_splits, c10::IntArrayRef input_splits,
                          const Launch& how) {
  check_dtypes("all_to_all_single", output, input);
  const auto run = [received = split_bytes(group, output, output_splits),
                    sent = split_bytes(group, input, input_splits)](
                       Transport& transport, const Tensors& in, const Tensors& out) {
    shuffle(transport, "all_to_all", out, received, in, sent);
  };
  return group.launch("all_to_all_single", {input}, {output}, how, run);
}

Pending barrier(Communicator& group, int device, const Launch& how) {
  const Tensor token = at::zeros({1}, at::TensorOptions(backend::npu(device)).dtype(at::kInt));
  return group.launch("barrier", {token}, {token}, how,
                      [](Transport& transport, const Tensors& in, const Tensors& /*out*/) {
                        agree_on_size(transport, "barrier", in[0]);
                        transport.all_reduce(in[0], Reduction::kSum);
                      });
}

Pending pass(Communicator& group, const Message& message) {
  const std::string_view op = message.outgoing ? "send" : "recv";
  require(checked_rank(group, op, message.peer) != group.rank(), op,
          "a rank can be its own peer only in batch_isend_irecv");
  return launch_messages(
      group, op, {message}, std::pair(message.peer, message.outgoing),
      [](Transport& transport, std::span<const Message> one) { transport.pass(one[0]); });
}

std::vector<Pending> pass_together(Communicator& group, std::vector<Message> messages) {
  constexpr std::string_view kOp = "batch_isend_irecv";
  int64_t unmatched = 0;
  for (const Message& message : messages) {
    if (checked_rank(group, kOp, message.peer) != group.rank()) continue;
    unmatched += message.outgoing ? 1 : -1;
  }
  require(unmatched == 0, kOp, "a rank must receive as many messages from itself as it sends");
  if (messages.empty()) return {};

  Tensors inputs, outputs;
  for (const Message& message : messages) {
    (message.outgoing ? inputs : outputs).push_back(message.tensor);
  }
  check_tensors(kOp, inputs, outputs);
  separate(kOp, inputs, outputs, [](size_t) { return false; });
  auto input = inputs.begin();
  for (Message& message : messages) {
    if (message.outgoing) message.tensor = *input++;
  }

  // Under Gloo, the lanes of the peers already run side by side.
  std::vector<Pending> launched;
  std::vector<Message> together;
  for (const Message& message : messages) {
    if (group.is_nccl() || message.peer == group.rank()) {
      together.push_back(message);
    } else {
      launched.push_back(pass(group, message));
    }
  }
  if (together.empty()) return launched;
  Communicator::Route route;
  if (!group.is_nccl()) route.emplace(group.rank(), true);
  launched.push_back(launch_messages(
      group, kOp, std::move(together), route,
      [](Transport& transport, std::span<const Message> all) { transport.exchange(all); }));
  return launched;
}

}  // namespace anynpu::hccl

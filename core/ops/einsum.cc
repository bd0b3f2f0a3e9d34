// einsum, from views, sums and matrix products.
#include <map>

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/matmul.h"
#include "core/op.h"

namespace berth {
namespace {

// A letter for each axis. The axes of an ellipsis have the last few of these, so that they line up as in broadcasting.
using Labels = std::string;
constexpr std::string_view kEllipsisLabels = "012345";

using Sizes = std::map<char, int64_t>;

struct Term {
  Tensor tensor;
  Labels labels;
};

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

// Those of `labels` that are, or are not, among `others`.
Labels filtered(Labels labels, const Labels& others, bool among) {
  std::erase_if(labels, [&](char label) { return has(others, label) != among; });
  return labels;
}

Shape axes_of(const Term& term, const Labels& labels) {
  Shape axes;
  for (const char label : labels) axes.push_back(static_cast<int64_t>(term.labels.find(label)));
  return axes;
}

Tensor arranged(const Term& term, const Labels& order) {
  return order == term.labels ? term.tensor : permute(term.tensor, axes_of(term, order));
}

int64_t elements(const Labels& labels, const Sizes& sizes) {
  int64_t count = 1;
  for (const char label : labels) count *= sizes.at(label);
  return count;
}

// ellipsis(letters) gives the number of axes that "..." stands for.
template <class Ellipsis>
Labels parse(const Op& op, std::string_view equation, Labels text, const Ellipsis& ellipsis) {
  const size_t dots = text.find("...");
  if (dots != Labels::npos) text.erase(dots, 3);
  for (const char label : text) {
    op.require((label >= 'a' && label <= 'z') || (label >= 'A' && label <= 'Z'),
               "\"{}\" is malformed: expected letters and at most one \"...\" for each tensor", equation);
  }
  if (dots != Labels::npos) text.insert(dots, kEllipsisLabels.substr(Shape::kMaxRank - ellipsis(std::ssize(text))));
  return text;
}

// Leaves one axis for each label.
void take_diagonals(const Op& op, Term& term) {
  for (size_t first = 0; first < term.labels.size();) {
    const char label = term.labels[first];
    const size_t second = term.labels.find(label, first + 1);
    if (second == Labels::npos) {
      ++first;
      continue;
    }
    const Shape shape = term.tensor.shape();
    const int64_t size = shape[static_cast<int>(first)];
    op.require(shape[static_cast<int>(second)] == size, "shape {} has two sizes for '{}'", shape, label);
    Shape order;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (axis != static_cast<int>(first) && axis != static_cast<int>(second)) order.push_back(axis);
    }
    order.push_back(static_cast<int64_t>(first));
    order.push_back(static_cast<int64_t>(second));
    term.tensor = slice(flatten(permute(term.tensor, order), -2), -1, 0, size * size, size + 1);
    term.labels.erase(second, 1).erase(first, 1).push_back(label);
  }
}

void sum_unless(Term& term, const Labels& needed) {
  const Labels summed = filtered(term.labels, needed, false);
  if (!summed.empty()) term = {sum(term.tensor, axes_of(term, summed)), filtered(term.labels, needed, true)};
}

// [batch..., down, across], without a copy where the matrices are stored either way round.
Tensor as_matrices(const Term& term, const Labels& batch, const Labels& down, const Labels& across,
                   const Sizes& sizes) {
  Tensor x = arranged(term, batch + down + across);
  if (down.size() == 1 && across.size() == 1) return x;
  const auto shape_with = [&](const Labels& first, const Labels& second) {
    Shape shape(std::span(x.shape().begin(), batch.size()));
    shape.push_back(elements(first, sizes));
    shape.push_back(elements(second, sizes));
    return shape;
  };
  if (term.labels == batch + across + down) return transpose(reshape(term.tensor, shape_with(across, down)), -1, -2);
  return reshape(x, shape_with(down, across));
}

Term contract(const Op& op, const Term& a, const Term& b, const Labels& needed, const Sizes& sizes) {
  const Labels shared = filtered(a.labels, b.labels, true);
  const Labels batch = filtered(shared, needed, true);
  const Labels summed = filtered(shared, needed, false);
  const Labels left = filtered(a.labels, shared, false);
  const Labels right = filtered(b.labels, shared, false);
  const Labels result = batch + left + right;
  op.require(result.size() <= Shape::kMaxRank, "a product of two operands has {} axes, expected at most {}",
             result.size(), Shape::kMaxRank);
  if (summed.empty()) {
    Tensor first = arranged(a, batch + left);
    Tensor second = arranged(b, batch + right);
    for (size_t i = 0; i < right.size(); ++i) first = unsqueeze(first, -1);
    for (size_t i = 0; i < left.size(); ++i) second = unsqueeze(second, static_cast<int>(batch.size()));
    return {first * second, result};
  }
  if (left.empty() && right.empty()) {
    Term product{a.tensor * arranged(b, a.labels), a.labels};
    sum_unless(product, needed);
    return product;
  }
  const Tensor product =
      matmul(as_matrices(a, batch, left, summed, sizes), as_matrices(b, batch, summed, right, sizes));
  Shape shape;
  for (const char label : result) shape.push_back(sizes.at(label));
  return {left.size() == 1 && right.size() == 1 ? product : reshape(product, shape), result};
}

// The labels of the result, and of all terms but two.
Labels needed_without(const std::vector<Term>& terms, size_t first, size_t second, Labels result) {
  for (size_t i = 0; i < terms.size(); ++i) {
    if (i != first && i != second) result += terms[i].labels;
  }
  return result;
}

std::pair<size_t, size_t> smallest_product(const std::vector<Term>& terms, const Labels& result, const Sizes& sizes) {
  std::pair<size_t, size_t> best{0, 1};
  double least = INFINITY;
  for (size_t second = 1; terms.size() > 2 && second < terms.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      const Labels both = terms[first].labels + filtered(terms[second].labels, terms[first].labels, false);
      double size = 1;
      for (const char label : filtered(both, needed_without(terms, first, second, result), true)) {
        size *= static_cast<double>(sizes.at(label));
      }
      if (size >= least) continue;
      least = size;
      best = {first, second};
    }
  }
  return best;
}

std::vector<Term> parse_terms(const Op& op, std::string_view equation, const Labels& text,
                              const std::vector<Tensor>& operands) {
  const auto listed = static_cast<size_t>(std::ranges::count(text, ',') + 1);
  op.require(listed == operands.size(), "\"{}\" has {} operands, and got {}", equation, listed, operands.size());
  std::vector<Term> terms;
  size_t begin = 0;
  for (const Tensor& x : operands) {
    op.require(is_floating(x.dtype()), "operand {} is {}, expected a floating dtype", terms.size(), x);
    const size_t end = text.find(',', begin);
    const Labels labels = parse(op, equation, text.substr(begin, end - begin),
                                [&x](int64_t letters) { return std::max<int64_t>(x.rank() - letters, 0); });
    op.require(std::ssize(labels) == x.rank(), "\"{}\" gives operand {} {} axes, and it has shape {}", equation,
               terms.size(), labels.size(), x.shape());
    terms.push_back({x, labels});
    begin = end + 1;
  }
  return terms;
}

// Also drops the axes of size one that broadcast.
Sizes agree_on_sizes(const Op& op, std::vector<Term>& terms) {
  Sizes sizes;
  for (const Term& term : terms) {
    for (int axis = 0; axis < term.tensor.rank(); ++axis) {
      const int64_t own = term.tensor.shape()[axis];
      int64_t& size = sizes.try_emplace(term.labels[axis], own).first->second;
      op.require(own == size || own == 1 || size == 1, "the operands have sizes {} and {} for '{}'", size, own,
                 term.labels[axis] > '9' ? Labels(1, term.labels[axis]) : "...");
      if (own != 1) size = own;
    }
  }
  for (Term& term : terms) {
    for (int axis = term.tensor.rank() - 1; axis >= 0; --axis) {
      if (term.tensor.shape()[axis] == sizes[term.labels[axis]]) continue;
      term.tensor = squeeze(term.tensor, axis);
      term.labels.erase(axis, 1);
    }
  }
  return sizes;
}

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands) {
  constexpr size_t kMaxOperands = 64;
  if (operands.empty() || operands.size() > kMaxOperands) {
    throw InvalidArgument(fmt::format("einsum: got {} operands, expected 1 to {}", operands.size(), kMaxOperands));
  }
  const Op op("einsum", operands[0].device());
  Labels text(equation);
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  std::vector<Term> terms = parse_terms(op, equation, text.substr(0, arrow), operands);
  Labels used;
  for (const Term& term : terms) used += term.labels;

  Labels result = filtered(Labels(kEllipsisLabels), used, true);
  if (arrow != Labels::npos) {
    result = parse(op, equation, text.substr(arrow + 2), [count = std::ssize(result)](int64_t) { return count; });
  } else {
    std::ranges::sort(used);
    for (const char label : used) {
      if (label > '9' && std::ranges::count(used, label) == 1) result += label;
    }
  }
  for (const char label : result) {
    op.require(has(used, label) && std::ranges::count(result, label) == 1,
               "\"{}\" has '{}' in its result, expected there once, and in an operand", equation, label);
  }

  for (Term& term : terms) take_diagonals(op, term);
  const Sizes sizes = agree_on_sizes(op, terms);
  for (size_t i = 0; i < terms.size(); ++i) sum_unless(terms[i], needed_without(terms, i, i, result));
  while (terms.size() > 1) {
    const auto [first, second] = smallest_product(terms, result, sizes);
    terms[first] = contract(op, terms[first], terms[second], needed_without(terms, first, second, result), sizes);
    terms.erase(terms.begin() + static_cast<ptrdiff_t>(second));
  }
  return arranged(terms[0], result);
}

}  // namespace berth

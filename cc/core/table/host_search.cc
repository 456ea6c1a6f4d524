// HostTable: the best keys for each of some queries.
//
// A fast estimate of every score, with a bound on its error, rules most rows out. The others are
// scored in double precision, in one fixed order. So neither the instruction set, the threads, the
// other queries nor a row's number has a say in the result.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "cc/core/base/error.h"
#include "cc/core/table/host_table.h"

namespace mxrec {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// As in Keras, a cosine divides by no squared norm below this.
constexpr double kLeastSquare = 1e-12;
// Rows that are scored together, and stay in the first- or second-level cache meanwhile.
constexpr int kBlock = 16 * kDotRowsAtOnce;
// With more queries than this, it pays to give each its own lane.
constexpr int kMostLoneQueries = 3;
constexpr int64_t kChunkBytes = 1 << 20, kMostBytes = 32 << 20, kMostQueriesAtOnce = 1024;

struct Candidate {
  // Whether this one comes first.
  bool operator<(const Candidate& other) const {
    return score != other.score ? score > other.score : key < other.key;
  }
  float score;
  Row row;
  int64_t key;
};

// The best `k` so far, as a heap with the last of them on top.
class Best {
 public:
  explicit Best(int64_t k) : k_(k) {}

  bool Wants(const Candidate& candidate) const {
    return static_cast<int64_t>(heap_.size()) < k_ || candidate < heap_.front();
  }
  float floor() const { return floor_; }
  void Add(const Candidate& candidate) {
    if (static_cast<int64_t>(heap_.size()) == k_) {
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.pop_back();
    }
    heap_.push_back(candidate);
    std::push_heap(heap_.begin(), heap_.end());
    if (static_cast<int64_t>(heap_.size()) == k_) floor_ = heap_.front().score;
  }
  const std::vector<Candidate>& all() const { return heap_; }

 private:
  int64_t k_;
  float floor_ = -kInfinity;
  std::vector<Candidate> heap_;
};

double Dot(const float* a, const float* b, int dim) {
  double sums[4] = {};
  int d = 0;
  for (; d + 4 <= dim; d += 4) {
    for (int i = 0; i < 4; ++i) sums[i] += double{a[d + i]} * b[d + i];
  }
  for (; d < dim; ++d) sums[0] += double{a[d]} * b[d];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

struct Query {
  const float* values;
  double divisor;                 // of its dot products
  double scale;                   // from an estimate, which is for a norm of 1, to a score
  std::vector<int64_t> excluded;  // sorted
};

}  // namespace

// One pass over the table, for some of a request's queries.
class HostTable::Search {
 public:
  Search(const HostTable& table, const SearchRequest& request, int64_t first, int64_t count)
      : table_(table), store_(*table.store_), request_(request), dim_(table.dim()), first_(first) {
    const bool alone = count <= kMostLoneQueries;
    units_.resize(dim_ * (alone ? count : (count + kDotQueries - 1) / kDotQueries * kDotQueries));
    for (int64_t q = 0; q < count; ++q) {
      const float* const values = request.queries + (first + q) * dim_;
      const double square = Dot(values, values, dim_), norm = std::sqrt(square);
      const double divisor = request.cosine ? std::sqrt(std::max(square, kLeastSquare)) : 1;
      const int64_t* const splits = request.exclude_splits + first + q;
      Query& query = queries_.emplace_back(Query{values, divisor, norm / divisor, {}});
      query.excluded.assign(request.excluded + splits[0], request.excluded + splits[1]);
      std::sort(query.excluded.begin(), query.excluded.end());
      const int64_t lane = q % kDotQueries;
      for (int64_t d = 0; d < dim_ && norm > 0; ++d) {
        units_[alone ? q * dim_ + d : (q - lane) * dim_ + d * kDotQueries + lane] =
            values[d] / norm;
      }
    }
  }

  void Run(int64_t tasks, const FoundKeys& found, const Workers& workers) const {
    const int64_t chunk =
        std::max<int64_t>(kChunkBytes / (dim_ * sizeof(float) + 16) / kBlock, 1) * kBlock;
    tasks = std::clamp<int64_t>(store_.end() / chunk, 1, tasks);
    std::vector<std::vector<Best>> best(tasks, std::vector(queries_.size(), Best(request_.k)));
    std::atomic<int64_t> next{0};
    workers.For(tasks, [&](int64_t task) {
      Scratch scratch;
      for (int64_t begin; (begin = next.fetch_add(chunk)) < store_.end();) {
        Read(begin, std::min(begin + chunk, store_.end()), scratch);
        for (size_t at = 0; at < scratch.rows.size(); at += kBlock) Score(scratch, at, best[task]);
      }
    });
    workers.ForRanges(queries_.size(), 16, [&](int64_t begin, int64_t end) {
      for (int64_t q = begin; q < end; ++q) Write(q, best, found);
    });
  }

 private:
  struct Scratch {
    std::vector<Row> rows;
    std::vector<const float*> values;  // of each, and then some more of the last
    std::vector<float> copies;         // unless the rows lie in RAM as floats
    std::vector<float> dots = std::vector<float>(kBlock * kDotQueries);
  };

  void Read(int64_t begin, int64_t end, Scratch& scratch) const {
    auto& [rows, values, copies, dots] = scratch;
    rows.resize(end - begin);
    size_t count = 0;
    for (int64_t row = begin; row < end; ++row) {
      rows[count] = row;
      count += store_.IsLive(row);
    }
    rows.resize(count);
    values.resize(count);
    if (store_.cache() == nullptr && !table_.bare_layout_.half_width()) {
      const SlabArray::View floats = store_.memory().floats();
      for (size_t i = 0; i < count; ++i) values[i] = floats.At<float>(rows[i]);
    } else {
      copies.resize(count * dim_);
      const auto copy = [&](int64_t i, RowView<const float> row) {
        scratch.values[i] = &scratch.copies[i * dim_];
        table_.bare_layout_.ReadValues(row.floats, &scratch.copies[i * dim_]);
      };
      store_.Visit(rows, copy, {});
    }
    if (count > 0) values.insert(values.end(), kDotAhead, values.back());
  }

  // The block of rows that starts at `at`.
  void Score(Scratch& scratch, size_t at, std::vector<Best>& best) const {
    const int count = std::min<size_t>(kBlock, scratch.rows.size() - at);
    const float* const* const values = &scratch.values[at];
    float* const dots = scratch.dots.data();
    const Kernels& kernels = ActiveKernels();
    float squares[kBlock], factors[kBlock], largest[kDotQueries];
    kernels.dot_one(values, count, dim_, units_.data(), dots, squares);
    const float most_square = kernels.largest(squares, count);
    std::fill_n(factors, kBlock, 1.0f);
    for (int i = 0; request_.cosine && i < count; ++i) {
      factors[i] = 1 / std::sqrt(std::max<float>(squares[i], kLeastSquare));
    }
    // The sum of a row that is not finite, or may overflow, says nothing.
    const bool is_bounded = most_square < 1e37f;
    const double error =
        (dim_ + 8) * 0x1p-22 * (request_.cosine ? 1 : std::sqrt(most_square) + 1e-15);

    const auto consider = [&](size_t q, float most, const float* estimates, int stride) {
      const Query& query = queries_[q];
      const auto ceiling = [&](float estimate) {
        return is_bounded ? static_cast<float>((estimate + error) * query.scale) : kInfinity;
      };
      if (ceiling(most) < best[q].floor()) return;
      for (int i = 0; i < count; ++i) {
        const float score = ceiling(estimates[i * stride]);
        if (score >= best[q].floor()) Offer(query, scratch.rows[at + i], values[i], score, best[q]);
      }
    };
    for (size_t q = 0; queries_.size() <= kMostLoneQueries && q < queries_.size(); ++q) {
      if (q > 0) kernels.dot_one(values, count, dim_, &units_[q * dim_], dots, squares);
      float most = -kInfinity;
      for (int i = 0; i < count; ++i) most = std::max(most, dots[i] *= factors[i]);
      consider(q, most, dots, 1);
    }
    for (size_t q = 0; queries_.size() > kMostLoneQueries && q < queries_.size();
         q += kDotQueries) {
      const int lanes = std::min<size_t>(kDotQueries, queries_.size() - q);
      kernels.dot_panel({values, count, dim_, &units_[q * dim_], lanes, factors, dots, largest});
      for (int i = 0; i < lanes; ++i) consider(q + i, largest[i], dots + i, kDotQueries);
    }
  }

  // The row's score is at most `ceiling`.
  void Offer(const Query& query, Row row, const float* values, float ceiling, Best& best) const {
    Candidate candidate{ceiling, row, store_.Key(row)};
    if (!best.Wants(candidate) || table_.padding_.IsUnread(candidate.key, /*pooled=*/true) ||
        std::binary_search(query.excluded.begin(), query.excluded.end(), candidate.key)) {
      return;
    }
    const double norm =
        request_.cosine ? std::sqrt(std::max(Dot(values, values, dim_), kLeastSquare)) : 1;
    candidate.score = Dot(query.values, values, dim_) / (query.divisor * norm);
    if (candidate.score > -kInfinity && best.Wants(candidate)) best.Add(candidate);
  }

  void Write(int64_t q, const std::vector<std::vector<Best>>& best, const FoundKeys& found) const {
    std::vector<Candidate> all;
    for (const auto& own : best) all.insert(all.end(), own[q].all().begin(), own[q].all().end());
    std::sort(all.begin(), all.end());
    for (int64_t i = 0, place = (first_ + q) * request_.k; i < request_.k; ++i, ++place) {
      const bool is_key = i < static_cast<int64_t>(all.size());
      found.values[place] = is_key ? all[i].score : -kInfinity;
      found.keys[place] = is_key ? all[i].key : kNoKeyFound;
      if (is_key) table_.GiveString(all[i].row, place, found);
    }
  }

  const HostTable& table_;
  const RowStore& store_;
  const SearchRequest& request_;
  const int dim_;
  const int64_t first_;
  std::vector<Query> queries_;
  std::vector<float> units_;  // the queries at a norm of 1: in rows if they are few, else in panels
};

void HostTable::TopK(const SearchRequest& request, const FoundKeys& found,
                     const Workers& workers) const {
  if (request.k < 1) FailInvalid("top_k of table '", name(), "' needs a k of at least 1.");
  if (!ActiveKernels().all_finite(request.queries, request.count * dim())) {
    FailInvalid("A query for table '", name(), "' is not finite.");
  }
  const auto lock = ReadLock();
  // Each thread keeps its own best for every query. A vector may hold twice what it needs.
  const int64_t threads = workers.threads(), kept = std::min(request.k, store_->size());
  const int64_t bytes = 2 * threads * kept * sizeof(Candidate) + dim() * sizeof(float);
  const int64_t at_once = std::clamp<int64_t>(kMostBytes / bytes, 1, kMostQueriesAtOnce);
  for (int64_t first = 0; first < request.count; first += at_once) {
    Search(*this, request, first, std::min(at_once, request.count - first))
        .Run(threads, found, workers);
  }
}

void HostTable::GiveString(Row row, int64_t place, const FoundKeys& found) const {
  if (!found.take_string) return;
  if (!store_->strings().Has(row)) {
    Fail(Error::Code::kFailedPrecondition, "Table '", name(), "' has no string for the key ",
         store_->Key(row),
         ", which came as an integer or from a save without strings. It gets its ",
         "string when that is next trained or assigned. Until then, leave strings=True out.");
  }
  found.take_string(place, store_->strings()[row]);
}

}  // namespace mxrec

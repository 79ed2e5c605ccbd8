// Reductions. A team of threads computes each output, and always joins its parts in one order.

constexpr int WARP = 32, MOST_THREADS = 512;

// Which of a task's blocks this is. In a row kernel, a block has the task to itself.
struct Share {
    Index block, blocks;
};

struct Span {
    Index first, end;
};

// One of `parts` consecutive stretches of a sum that several blocks share. It may be empty.
FUNCTION Span part_of(Index length, Index part, Index parts) {
    const Index each = (length + parts - 1) / parts;
    return {part * each, op_minimum(part * each + each, length)};
}

// One array for every reduction of a kernel, however many there are.
FUNCTION void* partial_totals() {
    __shared__ double memory[MOST_THREADS];
    return memory;
}

template <typename T> FUNCTION T from_lane(T value, int distance) {
    return __shfl_xor_sync(0xffffffffu, value, distance);
}
FUNCTION bool from_lane(bool value, int distance) { return from_lane(int(value), distance); }

// The total of TEAM threads that are SPACING apart, valid in the first of them.
// Every thread of the block must call it.
template <int TEAM, int SPACING, typename T, typename Join>
FUNCTION T team_total(T total, int member, Join join) {
    constexpr int IN_WARP = SPACING >= WARP ? 1 : TEAM < WARP / SPACING ? TEAM : WARP / SPACING;
#pragma unroll
    for (int half = IN_WARP / 2; half > 0; half /= 2) {
        total = join(total, from_lane(total, half * SPACING));
    }
    if (TEAM > IN_WARP) {
        T* partial = (T*)partial_totals() + threadIdx.x;
        *partial = total;
        __syncthreads();
        if (member == 0) {
            for (int other = IN_WARP; other < TEAM; other += IN_WARP) {
                total = join(total, partial[other * SPACING]);
            }
        }
        __syncthreads();
    }
    return total;
}

// store(i, the join of term(i, j) over the span range(i)), for each of `outputs`.
// ALONG says that neighbouring terms are neighbours in memory; otherwise the outputs are.
// Either way, neighbouring threads read neighbouring elements.
template <int THREADS, int TEAM, bool ALONG, typename T, typename Join, typename Range,
          typename Term, typename Store>
FUNCTION void reduce(Share share, Index outputs, T identity, Join join, Range range, Term term,
                     Store store) {
    constexpr int TEAMS = THREADS / TEAM;
    const int team = ALONG ? threadIdx.x / TEAM : threadIdx.x % TEAMS;
    const int member = ALONG ? threadIdx.x % TEAM : threadIdx.x / TEAMS;
    for (Index start = share.block * TEAMS; start < outputs; start += share.blocks * TEAMS) {
        const Index i = start + team;
        T total = identity;
        if (i < outputs) {
            const Span terms = range(i);
#pragma unroll 4
            for (Index j = terms.first + member; j < terms.end; j += TEAM) {
                total = join(total, T(term(i, j)));
            }
        }
        total = team_total<TEAM, ALONG ? 1 : TEAMS>(total, member, join);
        if (i < outputs && member == 0) store(i, total);
    }
}

/* Seeded random datatypes. */
#include "client.h"

enum { MOST_PARTS = 40 };

static uint64_t state;
static int kinds_of_number;

void seed_types(uint64_t seed, int has_complex) { state = seed, kinds_of_number = has_complex ? 5 : 4; }
int below(int limit) { return next_random(&state) % limit; }

static MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

/* Its extent is its bytes and `gap` more, so that items never overlap, as a receive requires. */
MPI_Datatype spaced(MPI_Datatype type, int gap) {
    MPI_Aint lower, extent;
    MPI_Type_get_true_extent(type, &lower, &extent);
    MPI_Type_create_resized(type, lower, extent + gap, &type);
    return type;
}

/* Parts in shuffled order at uneven distances: a struct, or with one type for all an indexed type. */
static MPI_Datatype random_parts(int depth, int is_struct) {
    int count = 1 + below(is_struct || depth > 1 ? 4 : MOST_PARTS), order[MOST_PARTS] = {0}, lengths[MOST_PARTS];
    MPI_Aint offsets[MOST_PARTS], next = 0, lower, extent;
    MPI_Datatype types[MOST_PARTS], shared = random_type(depth - 1), made;
    for (int index = 0; index < count; index++) {
        int other = below(index + 1);
        order[index] = order[other], order[other] = index;
    }
    for (int index = 0; index < count; index++) {
        int part = order[index];
        types[part] = is_struct ? random_type(below(depth)) : shared;
        lengths[part] = index ? below(4) : 1;
        MPI_Type_get_extent(types[part], &lower, &extent);
        offsets[part] = next - lower;
        next += lengths[part] * extent + (below(2) ? 0 : below(20));
    }
    if (is_struct) MPI_Type_create_struct(count, lengths, offsets, types, &made);
    else MPI_Type_create_hindexed(count, lengths, offsets, shared, &made);
    return made;
}

static MPI_Datatype random_subarray(MPI_Datatype inner) {
    int sizes[3], parts[3], starts[3], dimensions = 2 + below(2);
    for (int axis = 0; axis < 3; axis++) {
        parts[axis] = 1 + below(3), starts[axis] = below(2);
        sizes[axis] = starts[axis] + parts[axis] + below(2);
    }
    int order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    MPI_Type_create_subarray(dimensions, sizes, parts, starts, order, inner, &inner);
    return inner;
}

MPI_Datatype random_type(int depth) {
    const MPI_Datatype numbers[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX};
    if (depth == 0) return numbers[below(kinds_of_number)];
    MPI_Datatype made;
    int shape = below(5), rows = 1 + below(depth == 1 ? 30 : 4), len = 1 + below(4), stride = len + below(4);
    if (shape < 2) made = random_parts(depth, shape);
    else if (shape == 2) made = random_subarray(random_type(depth - 1));
    else if (shape == 3) MPI_Type_vector(rows, len, stride, random_type(depth - 1), &made);
    else {
        MPI_Datatype inner = random_type(depth - 1);
        MPI_Type_create_hvector(rows, len, -(len * extent_of(inner) + stride), inner, &made);
    }
    return spaced(made, below(2) ? 0 : below(9));
}

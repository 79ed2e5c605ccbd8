// Checked indices, and scatter-add.

// An index, counted from 0. One out of range raises the stop flag and reads as 0.
FUNCTION long long checked(long long* stop, long long index, long long low, long long size) {
    if (index < low || index >= size) {
        *stop = 1;
        return 0;
    }
    return index < 0 ? index + size : index;
}

// Several threads may add to one place, in no fixed order.
template <typename T> FUNCTION void scatter_add(T* place, T value) { atomicAdd(place, value); }
FUNCTION void scatter_add(long long* place, long long value) {
    atomicAdd((unsigned long long*)place, (unsigned long long)value);
}
FUNCTION void scatter_add(bool* place, bool value) {
    if (value) *place = true;
}

KERNEL dropout(u32 count, u32 width, const u32* offsets, u32 rows, const u64* keys, u64 salt, u32 threshold, float scale, const float* from, float* to) {
    ELEMENT(i, count);
    const u32 row = offsets ? row_of(offsets, rows, i / width) : i / width;
    const u64 place = i - (offsets ? offsets[row] : row) * width + 1ull;
    const u64 random = mix64((keys[row] ^ salt) + place * 0x9E3779B97F4A7C15ull);
    to[i] = from[i] * (random >> 40 >= threshold ? scale : 0.0f);
}

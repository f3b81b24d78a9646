// A stand-in for cuBLAS and cuBLASLt, on the stand-in driver's devices. Test-only.
//
// The numbers are those of cublas_api.h and cublasLt.h.

#include <cuda.h>

#include <bit>

#include "device.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { F32 = 0, BF16 = 14, COMPUTE_F32 = 68, COMPUTE_TF32 = 77, TF32_MATH = 3, RELU = 2, BIAS = 4 };
enum { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8, MAX_WORKSPACE_BYTES = 1 };

struct Blas {
    Context* context;
    CUstream stream = nullptr;
    void* workspace = nullptr;
    bool tf32 = false;
};

// Column-major.
struct Layout {
    int type;
    size_t rows, columns, leading;
};

struct Product {
    int compute;
    int transposed[2] = {0, 0};
    unsigned epilogue = 1;
    const float* bias = nullptr;
};

struct Choice {
    uint64_t algorithm[8];
    size_t workspace;
    int state;
    float waves;
    int reserved[4];
};
constexpr uint64_t CHOSEN = 0xC405E4;

// The factor as it takes part, column after column.
std::vector<float> unpack(const void* matrix, const Layout& layout, bool transposed, bool tf32) {
    std::vector<float> floats(layout.rows * layout.columns);
    for (size_t column = 0; column < layout.columns; ++column) {
        for (size_t row = 0, at = column * layout.leading; row < layout.rows; ++row, ++at) {
            const uint32_t bits = layout.type == BF16 ? ((const uint16_t*)matrix)[at] << 16 : ((const uint32_t*)matrix)[at];
            floats[transposed ? row * layout.columns + column : column * layout.rows + row] = std::bit_cast<float>(tf32 ? bits & ~0x1FFFu : bits);
        }
    }
    return floats;
}

int multiply(Blas* blas, CUstream handle, Product how, float alpha, const void* a, Layout of_a, const void* b, Layout of_b,
             float beta, float* c, Layout of_c, void* workspace) {
    Stream* stream = machine.usable((Stream*)handle);
    require(blas->context == stream->context && workspace, "cuBLAS runs in another context, or would allocate");
    for (const auto& [matrix, layout] : {std::pair{a, of_a}, {b, of_b}, {c, of_c}}) {
        require(layout.rows > 0 && layout.columns > 0 && layout.leading >= layout.rows, "a bad matrix size");
        machine.check_range(matrix, (layout.type == BF16 ? 2 : 4) * (layout.leading * (layout.columns - 1) + layout.rows), stream->context);
    }
    const size_t m = of_c.rows, n = of_c.columns, k = how.transposed[0] ? of_a.rows : of_a.columns;
    const bool agree = of_a.rows * of_a.columns == m * k && of_b.rows * of_b.columns == k * n;
    require(agree && (how.transposed[1] ? of_b.columns : of_b.rows) == k, "the sizes of a product disagree");
    Operation operation{{}, {{a, false}, {b, false}, {c, true}, {workspace, true}}};
    if (how.epilogue & BIAS) machine.check_range(how.bias, 4 * m, stream->context), operation.uses.push_back({how.bias, false});
    operation.run = [=] {
        if (TIMES_HOST) {
            // It needs no results, except logits that differ.
            for (size_t j = 0; m == 1 && j < n; ++j) c[j] = j * 2654435761u % 8191 / 2048.0f - 3;
            return;
        }
        const std::vector<float> left = unpack(a, of_a, how.transposed[0], how.compute == COMPUTE_TF32);
        const std::vector<float> right = unpack(b, of_b, how.transposed[1], how.compute == COMPUTE_TF32);
        std::vector<float> sums;
        for (size_t j = 0; j < n; ++j) {
            sums.assign(m, 0.0f);
            for (size_t l = 0; l < k; ++l) {
                for (size_t i = 0; i < m; ++i) sums[i] += left[l * m + i] * right[j * k + l];
            }
            for (size_t i = 0; i < m; ++i) {
                float& out = c[j * of_c.leading + i];
                out = alpha * sums[i] + (beta == 0 ? 0 : beta * out) + (how.epilogue & BIAS ? how.bias[i] : 0);
                if (how.epilogue & RELU && out < 0) out = 0;
            }
        }
    };
    machine.count(stream, "launches");
    return machine.queue(stream, operation) ? SUCCESS : EXECUTION_FAILED;
}

template <class T>
int set(T& to, const void* value, size_t bytes) {
    return bytes == sizeof to ? memcpy(&to, value, bytes), SUCCESS : INVALID_VALUE;
}

}  // namespace

extern "C" {

int cublasGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, SUCCESS; }
const char* cublasGetStatusName(int status) { return status == EXECUTION_FAILED ? "CUBLAS_STATUS_EXECUTION_FAILED" : "<unknown>"; }

int cublasCreate_v2(Blas** blas) {
    LOCKED;
    return machine.wait_for_device(), *blas = new Blas{machine.current()}, SUCCESS;
}

int cublasDestroy_v2(Blas* blas) {
    LOCKED;
    return machine.wait_for_device(), delete blas, SUCCESS;
}

// As in cuBLAS, this forgets the workspace.
int cublasSetStream_v2(Blas* blas, CUstream stream) { return blas->stream = stream, blas->workspace = nullptr, SUCCESS; }

int cublasSetWorkspace_v2(Blas* blas, void* workspace, size_t bytes) {
    LOCKED;
    machine.check_range(workspace, bytes, blas->context);
    return blas->workspace = workspace, SUCCESS;
}

int cublasSetMathMode(Blas* blas, int mode) { return blas->tf32 = mode == TF32_MATH, SUCCESS; }

int cublasSgemm_v2(Blas* blas, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha, const float* a, int lda,
                   const float* b, int ldb, const float* beta, float* c, int ldc) {
    LOCKED;
    const auto layout = [](bool transposed, size_t rows, size_t columns, size_t leading) {
        return transposed ? Layout{F32, columns, rows, leading} : Layout{F32, rows, columns, leading};
    };
    return multiply(blas, blas->stream, {blas->tf32 ? COMPUTE_TF32 : COMPUTE_F32, {transpose_a, transpose_b}}, *alpha, a,
                    layout(transpose_a, m, k, lda), b, layout(transpose_b, k, n, ldb), *beta, c, layout(false, m, n, ldc), blas->workspace);
}

int cublasLtMatmulDescCreate(Product** product, int compute, int scale) {
    require((compute == COMPUTE_F32 || compute == COMPUTE_TF32) && scale == F32, "a kind of product that the stand-in lacks");
    return *product = new Product{compute}, SUCCESS;
}

int cublasLtMatmulDescSetAttribute(Product* product, int attribute, const void* value, size_t bytes) {
    switch (attribute) {
        case TRANSA:
        case TRANSB: return set(product->transposed[attribute - TRANSA], value, bytes);
        case EPILOGUE: return set(product->epilogue, value, bytes);
        case BIAS_POINTER: return set(product->bias, value, bytes);
        default: violation("an attribute that the stand-in lacks");
    }
}

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    return *layout = new Layout{type, rows, columns, (size_t)leading}, SUCCESS;
}

int cublasLtMatmulPreferenceCreate(uint64_t** workspace) { return *workspace = new uint64_t{}, SUCCESS; }

int cublasLtMatmulPreferenceSetAttribute(uint64_t* workspace, int attribute, const void* value, size_t bytes) {
    return attribute == MAX_WORKSPACE_BYTES ? set(*workspace, value, bytes) : INVALID_VALUE;
}

int cublasLtMatmulDescDestroy(Product* product) { return delete product, SUCCESS; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(uint64_t* workspace) { return delete workspace, SUCCESS; }

int cublasLtMatmulAlgoGetHeuristic(Blas* blas, const Product* product, const Layout* a, const Layout* b, const Layout* c, const Layout* d,
                                   const uint64_t* workspace, int wanted, Choice* choice, int* found) {
    require(wanted > 0 && a->type == b->type && c->type == F32 && d->type == F32, "a kind of product that the stand-in lacks");
    require(a->type == F32 || product->compute == COMPUTE_F32, "bfloat16 is multiplied in another way than with f32 sums");
    require(a->type == F32 || blas->context->capability() >= 80, "bfloat16 is used on a card that lacks it");
    if (setting("STANDIN_NO_LT_KERNELS", 0)) return NOT_SUPPORTED;
    return *choice = {{CHOSEN}, *workspace}, *found = 1, SUCCESS;
}

int cublasLtMatmul(Blas* blas, const Product* product, const float* alpha, const void* a, const Layout* of_a, const void* b,
                   const Layout* of_b, const float* beta, const void* c, const Layout* of_c, float* d, const Layout* of_d,
                   const uint64_t* algorithm, void* workspace, size_t workspace_bytes, CUstream stream) {
    LOCKED;
    require(c == d && of_c == of_d && algorithm && *algorithm == CHOSEN, "a kind of product that the stand-in lacks");
    // Unless it is told otherwise, the heuristic takes this for granted.
    require(((uintptr_t)a | (uintptr_t)b | (uintptr_t)d | (uintptr_t)workspace) % 256 == 0, "cuBLASLt is given a misaligned matrix");
    require(of_a->type == F32 || (of_a->leading | of_b->leading) % 8 == 0, "bfloat16 is laid out as tensor cores cannot take it");
    machine.check_range(workspace, workspace_bytes, blas->context);
    ++machine.counts[of_a->type == BF16 ? "bf16_products" : "lt_products"];
    return multiply(blas, stream, *product, *alpha, a, *of_a, b, *of_b, *beta, d, *of_d, workspace);
}

}  // extern "C"

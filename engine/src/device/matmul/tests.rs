use super::*;

fn at(x: Matrix<'_>, i: usize, j: usize) -> f32 {
    x.values[if x.transposed { j * x.rows + i } else { i * x.columns + j }]
}

/// Every instruction set and precision that this processor has.
fn settings() -> Vec<(Arch, Precision)> {
    let mut all = vec![(Arch::new(), Precision::Bf16)];
    all.extend([Arch::new(), Arch::Scalar].map(|arch| (arch, Precision::F32)));
    #[cfg(target_arch = "x86_64")]
    all.extend(pulp::x86::V3::try_new().map(|isa| (Arch::V3(isa), Precision::F32)));
    all
}

/// Small whole numbers, so that every precision and order of summation gives the same floats.
#[test]
fn products_of_every_layout_and_edge_are_exact() {
    let mut rng = fastrand::Rng::with_seed(6);
    let mut shapes: Vec<[usize; 3]> =
        (0..150).map(|_| [rng.usize(1..30), rng.usize(1..40), rng.usize(1..120)]).collect();
    shapes.extend([[7, 1100, 33], [19, 512, 515], [17, 1, 140_000], [21, 43, 1]]);
    shapes.extend([[256, 9, 130], [5, 0, 3], [5, 0, 32], [0, 5, 3]]);
    let mut multiplier = Multiplier::default();
    for [m, k, n] in shapes {
        let [a, b, bias, before, y] = [m * k, k * n, n, m * n, m * n]
            .map(|len| (0..len).map(|_| f32::from(rng.i8(-4..=4))).collect::<Vec<_>>());
        for (a_transposed, b_transposed) in [(false, false), (true, false), (false, true)] {
            let a = Matrix { values: &a, rows: m, columns: k, transposed: a_transposed };
            let b = Matrix { values: &b, rows: k, columns: n, transposed: b_transposed };
            let (start, end) = (rng.usize(..3), rng.usize(..3));
            let cell = |cell: usize| {
                let first = [0.0, bias[cell % n], before[cell]][start];
                let sum =
                    (0..k).fold(first, |sum, x| sum + at(a, cell / n, x) * at(b, x, cell % n));
                [sum, sum.max(0.0), if y[cell] > 0.0 { sum } else { 0.0 }][end]
            };
            let expected: Vec<f32> = (0..m * n).map(cell).collect();
            let onto = [Onto::Zero, Onto::Bias(&bias), Onto::Output][start];
            let epilogue = [Epilogue::None, Epilogue::Relu, Epilogue::ReluGradient(&y)][end];
            for (arch, precision) in settings() {
                let mut out = before.clone();
                multiplier.precision = precision;
                multiplier.run_with(arch, Product { out: &mut out, onto, a, b, epilogue });
                assert!(
                    out == expected,
                    "{m} x {k} x {n}, transposed {a_transposed} and {b_transposed}, {arch:?}, {precision:?}"
                );
            }
        }
    }
}

#[test]
fn a_nan_passes_through_the_relu() {
    for (arch, precision) in settings() {
        let (mut out, ones) = ([0.0; 50], [1.0; 50]);
        let (a, b) = (Matrix::new(&[f32::NAN], 1), Matrix::new(&ones, 50));
        let product = Product { out: &mut out, onto: Onto::Zero, a, b, epilogue: Epilogue::Relu };
        Multiplier { precision, ..Multiplier::default() }.run_with(arch, product);
        assert!(out.iter().all(|x| x.is_nan()));
    }
}

#[test]
fn bf16_rounds_factors_to_the_nearest_and_sums_in_f32() {
    // bfloat16 has steps of 1/128 above 1.
    let (a, b) = ([1.0 + 3.0 / 512.0, 4096.0], [1.0, 1.0 + 1.0 / 512.0, 1.0, 0.0]);
    let mut out = [0.0; 2];
    let mut multiplier = Multiplier { precision: Precision::Bf16, ..Multiplier::default() };
    multiplier.product(&mut out, Onto::Zero, Matrix::new(&a, 2), Matrix::new(&b, 2));
    if Precision::Bf16.is_supported() {
        assert_eq!(out, [4097.0 + 1.0 / 128.0, 1.0 + 1.0 / 128.0]);
    } else {
        assert_eq!(out, [a[0] + a[1], a[0] * b[1]]);
    }
}

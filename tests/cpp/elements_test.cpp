// Conversions of the 16-bit floats, over every value.
#include "core/elements.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <limits>

namespace clearhead::detail {
namespace {

struct Format {
  const char* name;
  int fraction_bits;
  float (*decode)(std::uint16_t);
  std::uint16_t (*encode)(float);

  int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  /// From IEEE 754's definition. Infinity's bits give the power of two that would follow the largest number.
  double magnitude(int bits) const {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    return std::ldexp(fraction + (exponent == 0 ? 0 : 1 << fraction_bits), greater(exponent, 1) - bias - fraction_bits);
  }
};

class Elements : public testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(Formats, Elements,
                         testing::Values(Format{"float16", 10, from_float16, to_float16},
                                         Format{"bfloat16", 7, from_bfloat16, to_bfloat16}),
                         [](const auto& instance) { return instance.param.name; });

TEST_P(Elements, EveryFiniteValueDecodesExactlyAndEncodesBack) {
  const Format& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    ASSERT_EQ(format.decode(bits), format.magnitude(bits));
    ASSERT_EQ(format.decode(bits | 0x8000), -format.magnitude(bits));
    ASSERT_EQ(format.encode(format.decode(bits)), bits);
    ASSERT_EQ(format.encode(format.decode(bits | 0x8000)), bits | 0x8000);
  }
}

TEST_P(Elements, RoundsToNearestWithTiesToEven) {
  const Format& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto tie = static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
    ASSERT_EQ(format.encode(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(format.encode(tie), bits + bits % 2);
    ASSERT_EQ(format.encode(std::nextafter(tie, INFINITY)), bits + 1);
  }
}

TEST_P(Elements, InfinitiesAndNansSurvive) {
  const Format& format = GetParam();
  EXPECT_EQ(format.decode(format.encode(INFINITY)), INFINITY);
  EXPECT_EQ(format.decode(format.encode(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(format.decode(format.encode(std::bit_cast<float>(0x7F800001U)))));
  for (int bits = format.infinity() + 1; bits <= 0x7FFF; ++bits) ASSERT_TRUE(std::isnan(format.decode(bits)));
}

TEST(RunTimeElements, EachTypeLoadsWhatItStored) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    void* memory = std::calloc(3, size_of(dtype));
    store_float(memory, dtype, 1, -2.5F);
    const std::array loaded{load_float<double>(memory, dtype, 0), load_float<double>(memory, dtype, 1),
                            load_float<double>(memory, dtype, 2)};
    std::free(memory);
    EXPECT_EQ(loaded, (std::array{0.0, -2.5, 0.0}));
  }
}

TEST(RunTimeElements, AFiniteDoubleStaysFiniteAsAFloat) {
  const std::array values{std::numeric_limits<double>::lowest(), -std::numeric_limits<double>::infinity()};
  EXPECT_EQ(load_float<float>(values.data(), DType::float64, 0), std::numeric_limits<float>::lowest());
  EXPECT_EQ(load_float<float>(values.data(), DType::float64, 1), -INFINITY);
  EXPECT_EQ(load_float<double>(values.data(), DType::float64, 0), values[0]);
}

}  // namespace
}  // namespace clearhead::detail

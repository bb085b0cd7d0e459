"""The limits of floating-point arithmetic, as every solver draws them."""

#: Entries at most this large count as zero. Unused ones shrink for ever, and arithmetic on subnormal numbers is slow.
NEGLIGIBLE = 1e-140
#: A column whose squared norm is at most this counts as zero, since its inverse could overflow.
VANISHED = NEGLIGIBLE**2
#: A sum that is below this share of its terms is rounding error.
ROUNDING = 1e-12
#: A number must exceed another by this factor to count as larger. Counts give exact ties, and if rounding decided
#: those, a fit would depend on the unit of the values.
TIE = 1 + 1e-6
#: A column depends on others if they leave less than this share of its squared norm unexplained.
DEPENDENT = 1e-10

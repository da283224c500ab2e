/* Built once per CUDA library name. The loader accepts each in place of the real library, and
 * finds the functions in the one library that they all depend on. */
typedef int NotEmpty;

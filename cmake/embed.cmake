# Writes OUTPUT, a C++ file that holds every device header under ROOT/templates as a string.
file(GLOB_RECURSE headers RELATIVE ${ROOT} ${ROOT}/templates/*.cuh)
list(SORT headers)
set(entries "")
foreach(header IN LISTS headers)
  file(READ ${ROOT}/${header} text)
  string(APPEND entries "    {\"${header}\", R\"hotforge(${text})hotforge\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"framework/embedded.h\"
std::vector<hotforge::jit::Header> hotforge::embedded_templates() {
  return {
${entries}  };
}
")

"""The toolsets that come with agentpool. Tools and arguments are named as OpenCode names them.

read(filePath, offset, limit)    write(filePath, content)    edit(filePath, oldString, newString, replaceAll)
list(path)    glob(pattern, path)    grep(pattern, path, include)    bash(command, description, timeout in ms)
todowrite(todos: [{content, status}])    skill(name, file)    websearch(query)

OpenCode's `question` takes a list of questions like ours, and it has none of the other tools.
"""

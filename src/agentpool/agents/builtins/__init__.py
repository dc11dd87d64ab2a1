"""The built-in toolsets. Their tools and arguments have OpenCode's names, so that its clients can display the calls.

read(filePath, offset, limit)    write(filePath, content)    edit(filePath, oldString, newString, replaceAll)
list(path)    glob(pattern, path)    grep(pattern, path, include)    bash(command, description, timeout in ms)
todowrite(todos: [{content, status}])    skill(name, file)    websearch(query)

OpenCode's `question` takes a list of questions, where this one takes a single question. It lacks the other tools.
"""
